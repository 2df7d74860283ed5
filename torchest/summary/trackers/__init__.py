"""The trackers that come with torchest. Each imports its library only when it begins."""
