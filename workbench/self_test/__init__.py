"""`wb.doctor()`: does this environment work, and what is missing?"""
