-- For SQLite: two tables in memory, filled, indexed, joined, updated and thinned.
CREATE TABLE customers(id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, total INTEGER, note TEXT);
INSERT INTO customers SELECT value, 'customer ' || (value * 7919 % 20011) FROM generate_series(1, 20000);
INSERT INTO orders
  SELECT value, value * 104729 % 20000 + 1, value * 31 % 997, printf('%.*c', value % 200, 'n')
  FROM generate_series(1, 200000);
CREATE INDEX by_customer ON orders(customer, total);
SELECT name, sum(total), length(group_concat(upper(note))) FROM customers JOIN orders ON customer = customers.id
  GROUP BY name ORDER BY 2 DESC, 1 LIMIT 20;
UPDATE orders SET note = replace(note, 'nn', 'one') || total WHERE total % 3 = 0;
DELETE FROM orders WHERE total % 5 = 0;
SELECT count(DISTINCT note), length(json_group_array(json_object('id', id, 'total', total))) FROM orders;
