"""A method of one's own: the public class, and what runs a subclass of it in the training loop."""
