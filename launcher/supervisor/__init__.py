"""One loop over one queue of messages: start, watch, restart, stop."""
