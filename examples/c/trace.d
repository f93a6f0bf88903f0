/* What the shop sells. The names and types after `args->` come from the binary itself. */
#pragma D option quiet

shop:::order-start
{
    @quantity = lquantize(args->order->quantity, 1, 4);
}

shop:::order-done
{
    @orders[args->item] = count();
    @cents[args->item] = sum(args->price);
}

END
{
    printa("%-8s %@6d orders %@9d cents\n", @orders, @cents);
    printa("\nItems in an order:%@d", @quantity);
}
