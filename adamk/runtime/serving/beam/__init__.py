"""Beam search: its plan, the beams on the device, and the ranking that the host keeps."""
