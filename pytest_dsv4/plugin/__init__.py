"""Options, collection and the summary: all that knows pytest."""
