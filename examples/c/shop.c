/* A program with probes: it prices 10,000 orders. */

#include <stdio.h>

#include "probes.h"

struct order {
    int id;
    int quantity;
    const char *item;
};

static const struct {
    const char *name;
    long cents;
} menu[] = {{"coffee", 300}, {"coffee", 300}, {"tea", 250}, {"cake", 450}, {"coffee", 300}};

int main(void)
{
    long takings = 0;

    for (int id = 0; id < 10000; id++) {
        struct order order = {id, 1 + id % 3, menu[id % 5].name};
        SHOP_ORDER_START(&order);

        long price = order.quantity * menu[id % 5].cents;
        takings += price;

        /* The test is optional. It is worth making when the arguments are costly to compute. */
        if (SHOP_ORDER_DONE_ENABLED())
            SHOP_ORDER_DONE(order.item, price);
    }
    printf("The shop took %ld cents.\n", takings);
    return 0;
}
