"""Say why float16 fails, and convert a function to it.

walk       runs a traced function again, through its calls, loops and custom derivatives
autocast   a walk that chooses each operation's type
recording  a walk that counts what a watched run narrows
findings   the counts, as a user sees them
advice     what to try
page       their histograms
"""
