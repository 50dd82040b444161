"""Other libraries' classifiers, on the way in and on the way out.

In: `dispatch` picks the library, whose `load` returns a `Classifier`, and `splitting` makes our network
of it. Out: `joining` puts the weights together again, and the library's `save` writes them.
"""
