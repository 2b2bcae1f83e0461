"""Reads stored rows. Every route here must equal h5py."""
