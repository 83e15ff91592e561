"""The stages of `prepare`: splits, the leak filter, selection and shard writing."""
