"""The local tier: each node's folder, who backs up whom, and reads from peers."""
