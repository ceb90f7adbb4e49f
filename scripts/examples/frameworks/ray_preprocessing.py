"""Each rank hands its preprocessing to Ray. Without --share-ray, each would start a cluster.

distdebug run -n 2 --share-ray scripts/examples/frameworks/ray_preprocessing.py
"""

import ray
import torch
import torch.distributed as dist


@ray.remote
def square(number):
    return number * number


def main():
    dist.init_process_group("gloo")
    context = ray.init(num_cpus=2, object_store_memory=80 << 20, include_dashboard=False)
    total = torch.tensor(ray.get(square.remote(dist.get_rank() + 2)))
    dist.all_reduce(total)  # break here
    resources = ray.cluster_resources()
    print(f"total {total.item()} from {context.address_info['gcs_address']},", end=" ")
    print(f"with {resources['CPU']:g} CPUs and {resources.get('GPU', 0):g} GPUs")
    ray.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
