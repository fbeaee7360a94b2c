"""Finding the features that set some documents apart, and testing them on other documents."""
