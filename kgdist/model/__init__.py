"""Dialog encoder, facts encoder and decoder, their tuned kernels, and the export."""
