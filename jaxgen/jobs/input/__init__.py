"""Reads a job's input files into rows, and builds requests from rows."""
