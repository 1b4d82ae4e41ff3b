"""Timing steps, and tracing a sample of them op by op. Nothing here may change a result or end a job."""
