"""The parts of a decoder. Each is a description, and takes its weights as arguments."""
