"""Any encoder-decoder or causal model of transformers, fine-tuned. It needs the extra `pretrained`."""
