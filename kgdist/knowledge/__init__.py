"""Entity linking, tf-idf retrieval and informativeness scores."""
