// A BullMQ worker or producer on default settings.

import { argv } from "node:process";
import { Queue, Worker } from "bullmq";
import { Redis } from "ioredis";
import { address, complain, run } from "./report.js";

const options = { connection: address };

if (argv[3] === "worker") {
  const client = new Redis(address).on("error", complain);
  new Worker("jobs", ({ data }) => client.rpush("done:bullmq", data.job), options).on("error", complain);
} else {
  const queue = new Queue("jobs", options).on("error", complain);
  await run((job) => queue.add("record", { job }));
}
