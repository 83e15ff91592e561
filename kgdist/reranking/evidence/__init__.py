"""Whether a row's facts answer its question: the signs of it, and the words to quote if they do."""
