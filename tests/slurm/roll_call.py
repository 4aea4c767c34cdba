"""Run under a launcher: joins the job, and prints where this rank finds itself."""

import json
import os

import torch.distributed as dist

from sp_train.comm.groups import build_group
from sp_train.comm.launch import join, node_of_each_rank

join(600)
mine = [dist.get_rank(), int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), build_group(2, 600).nodes]
everyone = [None] * dist.get_world_size()
dist.all_gather_object(everyone, mine)
nodes = node_of_each_rank()
if dist.get_rank() == 0:
    print("roll call:", json.dumps({"ranks": everyone, "nodes": nodes}), flush=True)
dist.destroy_process_group()
