"""Shares a refund among the payments of an order. It has a bug, for docs/debug.md."""

import tine


@tine.tool(read_only=True)
def find_payments(order):
    return [{"card": "visa", "cents": 1900}, {"voucher": "SPRING", "cents": 1000}]


@tine.tool
def pay_back(card, cents):
    with open("ledger.txt", "a") as ledger:
        ledger.write(f"{card} {cents}\n")


def refund(order):
    paid = 0
    for payment in find_payments(order):
        pay_back(payment["card"], payment["cents"])
        paid += payment["cents"]
    return paid


print(refund("T7"))
