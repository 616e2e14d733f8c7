"""The pass over torch.compile's graphs: see rewrite.py."""
