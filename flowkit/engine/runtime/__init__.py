"""What all of a worker's runs share: the event loop, threads and timers."""
