"""Saves state in safetensors files, and resumes training from them."""
