"""On each host: reserves ports, starts tasks, watches them and relays their output."""
