"""Long runs that try to make a store lose, repeat or garble a step. Not shipped."""
