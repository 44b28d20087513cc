"""The web console: runs, questions, the square and the log of one journal, in a browser.

Pages are rendered on the server from the libraries' public reads. Each page and each action is a
plain function of a `Visit`, listed in `app`. One small script keeps an open page up to date.
"""
