"""The time on the manual clock of the square's tests."""

NOW = 1_900_000_000_000
