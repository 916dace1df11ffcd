"""Long runs that look for wrong results and leaks. Each is a program of its own."""
