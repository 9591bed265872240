"""From a raw DataFrame to a fitted classifier and its coefficient table."""
