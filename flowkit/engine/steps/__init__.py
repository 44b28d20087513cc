"""One step, from being wanted until it has settled or been stopped."""
