"""What stands round plan.py's loop: requests, chat, healing, alarms, and the further terms."""
