from playtune.cli.main import main

main()
