"""What a fitted classifier tells of its effects, its scores and its decisions."""
