"""What Flight Recorder dumps show: who waits for whom, who disagrees, who comes late."""
