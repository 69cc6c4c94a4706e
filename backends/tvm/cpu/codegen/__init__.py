"""What schedules write their loops with, and the way from those loops to object code."""
