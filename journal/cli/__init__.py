"""What the `flowkit`, `square` and `journal` commands share."""
