"""The games of TextArena 0.7.4 that tests/manual/outside.py finds to work offline."""

WITH_CHOICES = """
Crusade-v0 FifteenPuzzle-v0 KuhnPoker-v0 Othello-v0 PigDice-v0 SimpleTak-v0 Snake-v0 Surround-v0
ThreePlayerTicTacToe-v0 TicTacToe-v0 WildTicTacToe-v0
""".split()  # noqa: SIM905
WITH_RANDOM = """
2048-v0 Battleship-v0 Blackjack-v0 Briscola-v0 Chopsticks-v0 ConnectFour-v0 Cryptarithm-v0
FrozenLake-v0 GameOfPureStrategy-v0 GermanWhist-v0 Golf-v0 GuessTheNumber-v0 HighSociety-v0
IndianPoker-v0 IteratedMatchingPennies-v0 IteratedPrisonersDilemma-v0 IteratedRockPaperScissors-v0
IteratedTwoThirdsAverage-v0 IteratedUltimatumGame-v0 LiarsDice-v0 Mastermind-v0 MemoryGame-v0
Minesweeper-v0 Nim-v0 PegJump-v0 SecretMafia-v0 Secretary-v0 SimpleBlindAuction-v0
SimpleNegotiation-v0 Sokoban-v0 Taboo-v0 ThreeCardMonte-v0 ThreePlayerGOPS-v0 ThreePlayerIPD-v0
TowerOfHanoi-v0 TruthAndDeception-v0 UltimateTicTacToe-v0
""".split()  # noqa: SIM905
WITHOUT_RANDOM = """
Bandit-v0 Countdown-v0 LogicPuzzle-v0 RushHour-v0 Set-v0 Slitherlink-v0 Sudoku-v0
""".split()  # noqa: SIM905
CHOICES = sorted([*WITH_CHOICES, *WITH_RANDOM, *WITHOUT_RANDOM])
