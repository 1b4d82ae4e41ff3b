"""The workers of a data-parallel job as one group: joining it, and agreeing within it."""
