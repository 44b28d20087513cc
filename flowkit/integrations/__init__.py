"""One module for each outside library, behind its extra. They use only the public names of flowkit."""
