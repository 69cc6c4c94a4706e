"""Generating tokens: a decoder's network, made into steps that keep their cache in place, and the loop over them."""
