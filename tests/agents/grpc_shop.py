"""`grpc_shop.py PORT`: a gRPC server that notes each order in served.txt. Its clients import its messages and `Stub`."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

METHODS = {"Stock": "unary_unary", "Order": "unary_unary", "Watch": "unary_stream", "Sum": "stream_unary", "Chat": "stream_stream"}  # fmt: skip
FILE = """
    name: "shop.proto" package: "shop" syntax: "proto3"
    message_type { name: "Item" field { name: "name" number: 1 type: TYPE_STRING } field { name: "count" number: 2 type: TYPE_INT32 } }
    service { name: "Shop"
        method { name: "Stock" input_type: "Item" output_type: "Item" options { idempotency_level: NO_SIDE_EFFECTS } }
        method { name: "Order" input_type: "Item" output_type: "Item" }
        method { name: "Watch" input_type: "Item" output_type: "Item" server_streaming: true }
        method { name: "Sum" input_type: "Item" output_type: "Item" client_streaming: true }
    }
"""
file = descriptor_pool.Default().AddSerializedFile(
    text_format.Parse(FILE, descriptor_pb2.FileDescriptorProto()).SerializeToString()
)
Item = message_factory.GetMessageClass(file.message_types_by_name["Item"])


class Stub:
    def __init__(self, channel):
        for name, kind in METHODS.items():
            setattr(self, name, getattr(channel, kind)(f"/shop.Shop/{name}", Item.SerializeToString, Item.FromString))
        # This reader does not tell its type, so the answers are stored as bytes.
        self.Chat = channel.stream_stream("/shop.Shop/Chat", Item.SerializeToString, lambda data: Item.FromString(data))


class Shop:
    def Stock(item, context):
        context.send_initial_metadata([("shelf", "7")])
        context.set_trailing_metadata([("cost-bin", b"\xff")])
        if item.name == "absent":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such item")
        return Item(name=f"{item.name} {os.urandom(4).hex()}")

    def Order(item, context):
        with open("served.txt", "a") as file:
            file.write(f"{item.name}\n")
        return item

    def Watch(item, context):
        yield from (Item(count=n) for n in range(1, item.count + 1))
        while item.name == "for ever" and context.is_active():
            time.sleep(0.01)

    def Sum(items, context):
        return Item(count=sum(item.count for item in items))

    def Chat(items, context):
        yield from (Shop.Order(item, context) for item in items)


if __name__ == "__main__":
    handlers = {
        name: getattr(grpc, f"{kind}_rpc_method_handler")(getattr(Shop, name), Item.FromString, Item.SerializeToString)
        for name, kind in METHODS.items()
    }
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("shop.Shop", handlers)])
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
