"""From the patterns' explanations to a verdict and its revisions."""
