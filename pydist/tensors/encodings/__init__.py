"""What happens to values between source and destination."""
