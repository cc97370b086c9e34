"""Puts every source on one clock and one server, and finds runs and rollouts. It works on the index of segments."""
