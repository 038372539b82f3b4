"""The code behind the commands `doctor`, `survey` and `bench`."""
