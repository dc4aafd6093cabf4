"""From sources and a mix to the plan. It loads no data, and starts no process."""
