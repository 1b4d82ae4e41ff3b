"""What runs inside a task: the server, the script runner, timing and tracing, and the job's API."""
