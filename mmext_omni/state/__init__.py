"""The stored formats: what a checkpoint holds, its versions, and the sharded folder."""
