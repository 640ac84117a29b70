"""What is known of one job, and the questions that patterns ask of it."""
