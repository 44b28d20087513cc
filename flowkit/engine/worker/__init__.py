"""Finding runs, claiming them and giving them up."""
