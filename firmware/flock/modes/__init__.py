"""Ways of moving work between boards. A board imports one only while it serves it.

Each module has a class `Worker`, made from the node, the loaded stages by number, and the plan. The node
appends the plan's messages to its `inbox`, calls its `work` at each turn, and hands it the calls that its
`CALLS` names, which it answers. When the plan ends, the node calls its `empty`.

A worker may set `follows_beacons`, so that the board moves to a fixed board's channel, and `collects_early`,
so that garbage is collected before the heap is full.
"""
